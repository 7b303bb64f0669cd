"""One module per benchmark, each with `run(quick, output_directory) -> str`."""
