"""`train --dry-run`: a run's first examples, its costs and its memory, with no training."""
