"""Language models: sampling, SFT, DPO, and the rewards that judge their samples."""
