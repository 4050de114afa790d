"""Layers and activations."""

from tinyflux.nn.attention import KVCache, MultiHeadAttention
from tinyflux.nn.containers import Chain, Flatten
from tinyflux.nn.convolutions import Conv, ConvTranspose, DepthwiseConv
from tinyflux.nn.embedding import Embedding, EmbeddingBag
from tinyflux.nn.layer import Layer
from tinyflux.nn.linear import Dense
from tinyflux.ops.activations import gelu, relu, sigmoid
from tinyflux.ops.attention import dot_product_attention
from tinyflux.ops.convolution import conv, conv_transpose
from tinyflux.ops.rotary import rope
from tinyflux.ops.softmax import log_softmax, softmax
from tinyflux.ops.transcendental import tanh
