"""What a rank keeps between steps: stores, buckets of weights, and sums of gradients."""
