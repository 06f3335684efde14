"""What an op does and what its operands are for, however it is spelled."""

from enum import Enum, Flag, auto


class Kind(Flag):
    """What an op does.

    Each has one kind, and ``op.kind in Kind.ADD | Kind.MULTIPLY`` asks for several.
    """

    INPUT = auto()  # An input of the graph or of a subgraph.
    PARAMETER = auto()  # Stored and learned.
    CONSTANT = auto()  # Stored and not learned, such as a window.
    OUTPUT = auto()
    SIZE = auto()  # Reads or computes a size.
    RANGE = auto()  # Counts up.
    FILL = auto()  # Makes a tensor from numbers, and reads at most a shape.

    MOVE = auto()  # Rearranges or picks the elements of one tensor.
    JOIN = auto()  # Each element comes from one of several operands.
    CAST = auto()
    SIGN = auto()  # Changes or drops elements by their sign: neg, abs, relu.
    CLAMP = auto()  # The larger or the smaller of its operands.
    EXTREME = auto()  # The largest or the smallest along an axis, or in a window.
    RANK = auto()  # Gives positions, by the order of the values.
    ROUND = auto()
    COMPARE = auto()

    ADD = auto()  # Adds or subtracts.
    MULTIPLY = auto()
    DIVIDE = auto()
    POWER = auto()  # By a constant exponent.
    SLOPE = auto()  # Multiplies by a factor that depends on the sign, or on chance.
    EXP = auto()
    LOG = auto()
    SQUASH = auto()  # Its result is within -1 and 1, as tanh's.
    SINE = auto()  # Periodic and within -1 and 1.
    WRAP = auto()  # Periodic and of any size, as a remainder.

    SUM = auto()
    SCAN = auto()  # A running sum.
    SUM_OF_POWERS = auto()  # Also a product along an axis. Both grow faster than a sum.
    MEAN = auto()  # Along an axis, in a window, or between neighbours.
    LENGTH = auto()  # A vector's norm.
    LOG_SUM_EXP = auto()
    SOFTMAX = auto()
    LOG_SOFTMAX = auto()
    NORM = auto()  # Divides its input by that input's own size.
    SAMPLE = auto()  # Reads an image at fractional coordinates.

    PRODUCT = auto()  # A matmul or a convolution.
    ATTENTION = auto()
    FUSED = auto()  # Products and other steps in one op, as in a recurrent layer.
    CONTROL = auto()  # Runs subgraphs.
    OTHER = auto()

    STORED = PARAMETER | CONSTANT
    SOURCE = INPUT | STORED
    # These round nothing: each result is one of the operands' numbers, or a whole one.
    EXACT = MOVE | JOIN | CAST | SIGN | CLAMP | EXTREME | RANK | ROUND | COMPARE
    BOUNDED = SQUASH | SINE | SOFTMAX | LOG_SOFTMAX
    ALONG_AXES = SUM | SCAN | SUM_OF_POWERS | LENGTH | RANK  # These record what they reduce.
    CONTRACTION = PRODUCT | ATTENTION | FUSED
    # If all the data has one factor, the result has that factor too.
    KEEPS_A_FACTOR = (
        MOVE | JOIN | SIGN | CLAMP | EXTREME | ADD | SLOPE | SUM | SCAN | MEAN | LENGTH | SAMPLE
    ) | ATTENTION


class Role(Enum):
    """What an operand is to its op."""

    DATA = auto()
    WEIGHT = auto()  # A stored factor of a product, or the gain of a norm.
    BIAS = auto()  # Added to a product or a norm.
    DIVISOR = auto()
    SCORED = auto()  # The query and the key of attention.
    MASK = auto()  # Added to the scores of attention.
    COORDINATES = auto()
    SCALES = auto()  # The factors by which an image is resized.
    OTHER = auto()  # An index, a condition, a size or an option.


class Holds(Enum):
    """What a result holds. Of several results, the first counts."""

    FLOAT = auto()  # float32, which is all that lowering changes.
    INTEGER = auto()
    BOOL = auto()
    SIZE = auto()
    OTHER = auto()
