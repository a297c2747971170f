"""What every other folder uses: errors, argument checks, files, progress bars and the process group."""
