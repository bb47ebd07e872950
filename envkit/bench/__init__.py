"""The harness behind `envkit bench` and the scripts in `benchmarks/`. It is not a public interface."""
