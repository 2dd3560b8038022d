from works import (
    agents,
    architectures,
    decoding,
    embedding,
    inference,
    pictures,
    preferences,
    rollouts,
    table,
    token_models,
)

WORKS = (
    embedding.WORKS
    | token_models.WORKS
    | preferences.WORKS
    | rollouts.WORKS
    | agents.WORKS
    | architectures.WORKS
    | pictures.WORKS
    | table.WORKS
    | inference.WORKS
    | decoding.WORKS
)
