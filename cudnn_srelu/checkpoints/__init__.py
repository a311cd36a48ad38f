"""Reading, converting, saving and exporting models with packed layers."""

import cudnn_srelu.nn  # noqa: F401  # It re-exports this package's functions, so it must not find them half imported.
