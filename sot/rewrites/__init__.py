"""Changes to what was recorded, which serve every driver."""
