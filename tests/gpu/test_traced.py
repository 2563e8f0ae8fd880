"""A traced network is fine-tuned from CUDA graphs, with the same losses as in eager execution."""

import pytest
import torch
from torch import nn
from torchvision.models.convnext import CNBlock
from torchvision.models.vision_transformer import VisionTransformer

from hoplite_core.audit.loaded_model import NormalizedModel
from hoplite_core.audit.preprocessing import Normalization
from hoplite_core.audit.tracing import trace_model
from tests.support.bars import BAR_SHAPE, CLASS_COUNT
from tests.support.training import CPU, LINF, train_model

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

GPU = torch.device("cuda")


def build_convolutional_network():
    stem = [nn.Conv2d(BAR_SHAPE[0], 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(2)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(), nn.Linear(8, CLASS_COUNT)]
    return nn.Sequential(*stem, CNBlock(8, layer_scale=1.0, stochastic_depth_prob=0.0), *head)


def build_transformer():
    transformer = VisionTransformer(8, 4, num_layers=1, num_heads=2, hidden_dim=16, mlp_dim=32, num_classes=CLASS_COUNT)
    return nn.Sequential(nn.Conv2d(BAR_SHAPE[0], 3, 1), nn.Upsample((8, 8)), transformer)


def trace_network(build_network):
    torch.manual_seed(0)
    return trace_model(NormalizedModel(build_network().eval(), Normalization(), CPU), BAR_SHAPE, "pretrained", {})


@pytest.mark.parametrize("build_network", [build_convolutional_network, build_transformer])
def test_fine_tuning_with_cuda_graphs_matches_eager_execution(build_network):
    def compute_loss_curve(cuda_graphs):
        model = trace_network(build_network).to(GPU)
        assert model.architecture.supports_cuda_graphs
        overrides = {"optimizer": "adam", "learning_rate": 1e-3, "eps_warmup_fraction": 0, "cuda_graphs": cuda_graphs}
        _, state = train_model([LINF], steps=20, model=model, overrides=overrides)
        return [metrics.loss for metrics in state.validation_history]

    assert compute_loss_curve(cuda_graphs=True) == pytest.approx(compute_loss_curve(cuda_graphs=False), rel=0.01)
