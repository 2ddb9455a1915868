"""What every layer uses: files, seeds and long arrays."""
