"""The GPU's two paths: batches for throughput, and a resident kernel for latency."""
