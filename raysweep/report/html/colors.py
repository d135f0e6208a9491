"""The color palette of the charts."""

BLACK = "#1b2430"
DARK_GRAY = "#6b7686"
GRAY = "#98a2b0"
BLUE = "#2563c9"
ORANGE = "#e08a12"
GREEN = "#12876a"
PURPLE = "#8f56c7"
TEAL = "#22b8cf"
RED = "#cf3b35"
SCORE_COLORS = ["#e3d98a", "#b9d68b", "#86c79c", "#54b2b0", "#3595bb", "#2772b2", "#254c9c", "#172a6b"]
"""A sequential scale from the worst score to the best."""
STATUS_COLORS = {"pruned": GRAY, "unfinished": ORANGE, "completed": BLUE, "error": RED}
"""Keyed by the result of `get_status_category`, in drawing order."""
