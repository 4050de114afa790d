"""The workloads in each framework. Each module imports only its own framework."""
