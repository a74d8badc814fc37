"""Who holds which slice: the plan and its arithmetic."""
