from works import agents, embedding, inference, preferences, rollouts, table

WORKS = embedding.WORKS | preferences.WORKS | rollouts.WORKS | agents.WORKS | table.WORKS | inference.WORKS
