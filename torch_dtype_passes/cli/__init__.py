"""The command line. It imports torch only once the arguments are parsed."""

import errno
import functools
import logging
import sys
import traceback
import warnings
from collections.abc import Sequence
from tempfile import gettempdir

from ..errors import DtypeError, DtypeWarning, InputError
from .arguments import build_parser, error_as_json

BAD_INPUT, BUG = 2, 3


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0 if all is well, 1 if a check failed, 2 for bad input and 3 for a bug of ours."""
    as_json = not {"--json", "--summary"}.isdisjoint(sys.argv[1:] if argv is None else argv)
    options = build_parser(as_json=as_json).parse_args(argv)
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):  # A name need not fit the terminal's encoding.
            stream.reconfigure(errors="backslashreplace")
    try:
        from . import commands, user_code

        if not options.debug:
            _silence_torch()
        with user_code.users_modules(options.imports):
            # These come first, so that their modules are among the files that the command reads.
            options.metric = user_code.metric_named(getattr(options, "metric", None))
            options.custom_ops = user_code.custom_ops_named(getattr(options, "custom_op", ()))
            return int(getattr(commands, f"run_{options.command}")(options))
    except KeyboardInterrupt:
        return 130
    except (DtypeError, InputError, ImportError, OSError) as error:
        if options.debug:
            raise
        print(f"torch-dtype-passes: error: {_one_line(error)}", file=sys.stderr)
        if as_json:
            print(error_as_json(_one_line(error)))
        return BAD_INPUT
    except Exception:
        traceback.print_exc()
        print(
            "torch-dtype-passes: internal error. This is a bug in the library, not in your input: "
            "please report it with the traceback above.",
            file=sys.stderr,
        )
        return BUG


def _silence_torch() -> None:
    """Silences torch.

    It logs whole tracebacks for a bad file, and warns about its own internals.
    """
    for name in list(logging.root.manager.loggerDict):
        if name.partition(".")[0] in ("torch", "onnxscript", "onnx_ir"):
            logging.getLogger(name).setLevel(logging.CRITICAL)
    warnings.simplefilter("ignore")
    warnings.filterwarnings("default", category=DtypeWarning)
    # Python forgets what it has shown whenever torch changes a filter.
    show_once = functools.cache(lambda text: print(f"warning: {text}", file=sys.stderr))
    warnings.showwarning = lambda message, *_, **__: show_once(str(message))


def _one_line(error: Exception) -> str:
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return f"{error.strerror}. Free some space beside the output and in {gettempdir()}."
    if isinstance(error, OSError) and error.filename is not None:
        return f"{error.filename}: {error.strerror}. Check the path."
    return " ".join(str(error).split()) or type(error).__name__
