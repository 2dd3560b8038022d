"""Inputs of the encoder-decoders that write down what they hear or see, such as Whisper and TrOCR."""
