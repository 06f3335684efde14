"""The kind of each ONNX op, onnxruntime's contrib ops included, and the role of each operand."""

from .kinds import Kind, Role

_NAMES = {
    Kind.CONSTANT: "Constant",
    Kind.SIZE: "Shape Size SequenceLength",
    Kind.RANGE: "Range",
    Kind.FILL: """ConstantOfShape EyeLike RandomNormal RandomNormalLike RandomUniform
        RandomUniformLike BlackmanWindow HammingWindow HannWindow MelWeightMatrix SequenceEmpty""",
    Kind.MOVE: """Identity Reshape Flatten Squeeze Unsqueeze Expand Transpose Slice Split Tile Pad
        Trilu Gather GatherElements GatherND Compress DepthToSpace SpaceToDepth CenterCropPad
        ReverseSequence Dropout MaxUnpool Unique SplitToSequence SequenceAt SequenceErase
        ConcatFromSequence Optional OptionalGetElement GatherBlockQuantized""",
    Kind.JOIN: """Concat Where Scatter ScatterElements ScatterND TensorScatter SequenceConstruct
        SequenceInsert OneHot""",
    Kind.CAST: "Cast CastLike",
    Kind.SIGN: "Neg Abs Relu",
    Kind.CLAMP: "Max Min Clip",
    Kind.EXTREME: "ReduceMax ReduceMin MaxPool GlobalMaxPool",
    Kind.RANK: "ArgMax ArgMin TopK Multinomial NonMaxSuppression",
    Kind.ROUND: "Ceil Floor Round Sign QuantizeLinear DynamicQuantizeLinear",
    Kind.COMPARE: """Equal Less LessOrEqual Greater GreaterOrEqual IsNaN IsInf And Or Xor Not
        NonZero Hardmax OptionalHasElement""",
    Kind.ADD: "Add Sub Sum BiasAdd",
    Kind.MULTIPLY: "Mul",
    Kind.DIVIDE: "Div",
    Kind.POWER: "Pow Sqrt Reciprocal",
    Kind.SLOPE: "LeakyRelu PRelu",
    Kind.EXP: "Exp Expm1",
    Kind.LOG: "Log Log1p",
    Kind.SQUASH: "Tanh Sigmoid HardSigmoid Erf Softsign",
    Kind.SINE: "Sin Cos",
    Kind.WRAP: "Tan Mod",
    Kind.SUM: "ReduceSum",
    Kind.SCAN: "CumSum",
    Kind.SUM_OF_POWERS: "ReduceProd ReduceSumSquare CumProd",
    Kind.MEAN: "ReduceMean Mean AveragePool GlobalAveragePool Resize Upsample Col2Im",
    Kind.LENGTH: "ReduceL1 ReduceL2 LpPool GlobalLpPool",
    Kind.LOG_SUM_EXP: "ReduceLogSumExp LogCumSumExp",
    Kind.SOFTMAX: "Softmax BiasSoftmax",
    Kind.LOG_SOFTMAX: "LogSoftmax",
    Kind.NORM: """LayerNormalization RMSNormalization GroupNormalization InstanceNormalization
        LpNormalization MeanVarianceNormalization SimplifiedLayerNormalization
        SkipLayerNormalization SkipSimplifiedLayerNormalization GroupNorm SkipGroupNorm""",
    Kind.SAMPLE: "GridSample RoiAlign MaxRoiPool",
    Kind.PRODUCT: "MatMul Gemm Einsum Conv ConvTranspose FusedMatMul",
    Kind.ATTENTION: "Attention",
    Kind.FUSED: """LSTM GRU RNN DeformConv ConvInteger MatMulInteger QLinearConv QLinearMatMul
        GroupedMatMul LinearAttention CausalConvWithState com.microsoft.Attention MultiHeadAttention
        GroupQueryAttention FusedConv FusedGemm NhwcConv MatMulNBits MoE DynamicQuantizeMatMul
        MatMulIntegerToFloat""",
    Kind.CONTROL: "If Loop Scan SequenceMap",
    Kind.OTHER: """Acos Acosh Asin Asinh Atan Atanh Cosh Sinh Celu Elu Selu Gelu GeGLU SwiGLU Swish
        HardSwish Mish Shrink Softplus ThresholdedRelu AffineGrid BatchNormalization LRN Bernoulli
        BitCast BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor DFT STFT Det DequantizeLinear
        DequantizePacked Pack Unpack ReduceLogSum RotaryEmbedding NegativeLogLikelihoodLoss
        SoftmaxCrossEntropyLoss ImageDecoder RegexFullMatch StringConcat StringNormalizer
        StringSplit TfIdfVectorizer BiasGelu FastGelu QuickGelu BiasSplitGelu
        EmbedLayerNormalization""",
}
KINDS = {name: kind for kind, names in _NAMES.items() for name in names.split()}
POWERS = {"Sqrt": 0.5, "Reciprocal": -1}
# These square their operand inside, and a half kernel may do that in half.
OVERFLOW_INSIDE = {"ReduceL2", "ReduceSumSquare", "LpNormalization", "RMSNormalization"}

_DATA, _WEIGHT, _BIAS, _OTHER = Role.DATA, Role.WEIGHT, Role.BIAS, Role.OTHER
_ALL_DATA = Kind.JOIN | Kind.CLAMP | Kind.COMPARE | Kind.ADD | Kind.MULTIPLY | Kind.WRAP
_ALL_DATA |= Kind.PRODUCT | Kind.FUSED | Kind.CONTROL | Kind.OTHER
_ROLES = {
    name: roles
    for names, roles in {
        "Where": (_OTHER, _DATA, _DATA),
        "Scatter ScatterElements ScatterND": (_DATA, _OTHER, _DATA),
        "Pad": (_DATA, _OTHER, _DATA),
        "Resize Upsample": (_DATA, Role.SCALES, Role.SCALES),
        "Div": (_DATA, Role.DIVISOR),
        "Gemm Conv ConvTranspose": (_DATA, _DATA, _BIAS),
        "PRelu LayerNormalization RMSNormalization GroupNormalization InstanceNormalization"
        " SimplifiedLayerNormalization": (
            _DATA,
            _WEIGHT,
            _BIAS,
        ),
        "BiasSoftmax": (_DATA, Role.MASK),
        "GridSample RoiAlign MaxRoiPool": (_DATA, Role.COORDINATES),
        "DeformConv": (_DATA, _WEIGHT, Role.COORDINATES, _BIAS),
        "Attention": (Role.SCORED, Role.SCORED, _DATA, Role.MASK, Role.SCORED, _DATA),
        "MultiHeadAttention": (Role.SCORED, Role.SCORED, _DATA, _BIAS, _OTHER, Role.MASK),
        "com.microsoft.Attention": (_DATA, _WEIGHT, _BIAS, _OTHER, _DATA, Role.MASK),
    }.items()
    for name in names.split()
}


def name_in_table(domain: str, op_type: str) -> str:
    """Returns the op's key in the table.

    A contrib op goes by its bare name, unless ONNX has another op of that name.
    """
    return full if (full := f"{domain}.{op_type}") in KINDS else op_type


def kind_of(domain: str, op_type: str) -> Kind | None:
    """Returns the op's kind, or None if the table does not know it."""
    is_known = domain in ("", "ai.onnx", "com.microsoft")
    return KINDS.get(name_in_table(domain, op_type)) if is_known else None


def role_of(name: str, kind: Kind, position: int) -> Role:
    if name in _ROLES:
        return _ROLES[name][position] if position < len(_ROLES[name]) else _OTHER
    if kind in Kind.SIZE | Kind.RANGE | Kind.FILL:  # They read a shape at most.
        return _OTHER
    return _DATA if position == 0 or kind in _ALL_DATA or name == "Mean" else _OTHER
