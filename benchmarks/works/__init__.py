from works import agents, embedding, inference, preferences, rollouts, table, token_models

WORKS = (
    embedding.WORKS
    | token_models.WORKS
    | preferences.WORKS
    | rollouts.WORKS
    | agents.WORKS
    | table.WORKS
    | inference.WORKS
)
