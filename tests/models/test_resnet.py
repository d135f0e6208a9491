from raysweep.models.resnet import ResNet


def test_resnet_32_has_the_published_parameter_count():
    assert sum(parameter.numel() for parameter in ResNet(depth=32, class_count=10).parameters()) == 464_154
