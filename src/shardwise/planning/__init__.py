"""Caller: choosing devices and a layout, with memory budgets and time estimates."""
