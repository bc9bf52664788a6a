# The public names. `__init__.py` reads this list, and imports each name when it is first used.
from .change import draw_change as draw_change
from .drawing import draw as draw
from .figure import Plot as Plot
from .picture import Picture as Picture
from .plot_depth import plot_errors as plot_errors
from .plot_latency import plot_calibration as plot_calibration
from .plot_latency import plot_roofline as plot_roofline
from .plot_latency import plot_timeline as plot_timeline
from .plot_storage import plot_buffers as plot_buffers
from .plot_storage import plot_memory as plot_memory
from .plot_sweep import plot_sweep as plot_sweep
from .report import save_report as save_report
from .timeline import save_trace as save_trace
