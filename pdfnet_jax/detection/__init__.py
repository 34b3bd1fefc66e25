"""Detections: polygonization, NMS, geometry, and merging across scenes."""
