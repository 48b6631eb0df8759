"""What every other part uses: errors, warnings, limits, exact sums and storage."""
