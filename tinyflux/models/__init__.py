"""Well-known architectures, made of public layers, and their pretrained weights."""

from tinyflux.models.bert import BERT
from tinyflux.models.gpt2 import GPT2
from tinyflux.models.llama import Llama
from tinyflux.models.pretrained import from_pretrained
from tinyflux.models.resnet import ResNet
from tinyflux.models.vit import ViT
