"""What the tasks on prompts and completions share."""
