"""Dataset readers, the splitter and the on-disk array cache."""
