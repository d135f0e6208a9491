"""Network architectures, pretrained backbones, the activation cache and the exported model format."""
