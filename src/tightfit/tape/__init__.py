"""The tape: what ran outside the programs, recorded so that its results can be dropped and made again."""
