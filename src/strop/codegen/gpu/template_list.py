"""The built-in templates for GPUs."""

from strop.templates.gpu.attention import GpuAttention
from strop.templates.gpu.auto import GpuAuto
from strop.templates.gpu.conv import GpuConv
from strop.templates.gpu.depthwise import GpuDepthwise
from strop.templates.gpu.matmul import GpuMatMul
from strop.templates.gpu.rows import GpuRows

TEMPLATES = (GpuConv, GpuDepthwise, GpuMatMul, GpuAttention, GpuRows, GpuAuto)
AUTOMATIC = GpuAuto
