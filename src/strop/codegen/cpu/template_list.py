"""The built-in templates for processors."""

from strop.templates.auto import Auto
from strop.templates.cpu.attention import BlockedAttention
from strop.templates.cpu.attention_weights import SoftmaxOfProduct
from strop.templates.cpu.direct import DirectConv
from strop.templates.cpu.few_filters import FewFilters
from strop.templates.cpu.integer_winograd import IntegerWinograd
from strop.templates.cpu.matmul import TiledMatMul
from strop.templates.cpu.matrix import MatrixUnit
from strop.templates.cpu.packed import PackedProduct
from strop.templates.cpu.paired import PairedProduct
from strop.templates.cpu.quantizing import Quantize
from strop.templates.cpu.range_scan import RangeScan
from strop.templates.cpu.recurrent import SharedRecurrence
from strop.templates.cpu.rotary import Rotary
from strop.templates.cpu.rounded_attention import RoundedAttention
from strop.templates.cpu.rounded_direct import RoundedConv
from strop.templates.cpu.rows import Rows
from strop.templates.cpu.single_query import SingleQuery
from strop.templates.cpu.sliding import DepthwiseConv, Pooling
from strop.templates.cpu.small_winograd import SmallWinograd
from strop.templates.cpu.strassen import Strassen
from strop.templates.cpu.strips import Strips
from strop.templates.cpu.subpixel import SubpixelConv
from strop.templates.cpu.winograd import Winograd

TEMPLATES = (
    DirectConv,
    RoundedConv,
    Winograd,
    SmallWinograd,
    IntegerWinograd,
    SubpixelConv,
    FewFilters,
    DepthwiseConv,
    Pooling,
    TiledMatMul,
    Strassen,
    PairedProduct,
    MatrixUnit,
    PackedProduct,
    BlockedAttention,
    RoundedAttention,
    SoftmaxOfProduct,
    SingleQuery,
    Rotary,
    SharedRecurrence,
    Rows,
    RangeScan,
    Quantize,
    Strips,
    Auto,
)
AUTOMATIC = Auto
