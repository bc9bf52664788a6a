# The public names. `__init__.py` reads this list, and imports each name when it is first used.
from .base import Context as Context
from .base import Engine as Engine
from .base import EquivalenceError as EquivalenceError
from .base import InconclusiveError as InconclusiveError
from .base import Pass as Pass
from .base import PassError as PassError
from .base import PostcheckError as PostcheckError
from .base import PrecheckError as PrecheckError
from .base import PrecisionError as PrecisionError
from .base import Stage as Stage
from .manager import optimize as optimize
from .precision.report import Conversion as Conversion
from .result import Result as Result
from .result import Step as Step
from .rewrite import Replacement as Replacement
from .rewrite import RewritePass as RewritePass
from .rewrite import Rewriter as Rewriter
