"""The least that each job could cost: no checks, no locks and no episodes."""
