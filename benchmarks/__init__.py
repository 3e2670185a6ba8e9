"""Speed against peers, side by side. Each public module here is one benchmark, with a function `run(folder)`."""
