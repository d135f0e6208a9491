"""Pretrained image backbones from transformers.

To add an architecture, subclass `base.Backbone` in a module of `adapters` and list it in `registry.BACKBONES`.
"""
