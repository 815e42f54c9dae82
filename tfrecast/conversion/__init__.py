"""The conversion job: its stages, write strategies and result cache."""
