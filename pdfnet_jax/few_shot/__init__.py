"""Few-shot object detection on frozen DINOv2 tokens: features, head, fitting and validation."""
