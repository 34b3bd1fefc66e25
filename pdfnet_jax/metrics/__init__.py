"""Saliency and detection metrics, with bootstrap intervals. Arrays in, numbers out."""
