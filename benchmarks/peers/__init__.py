"""The peers, one module a library, each in the fastest set-up that we found for it."""
