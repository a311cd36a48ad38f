"""The paths that a model which release 0.2.0 pickled names. It refers to our `save_pretrained` and our quantizer."""

import sys

from cudnn_srelu.checkpoints import quantizer, saving

sys.modules.update({f"{__name__}.quantizer": quantizer, f"{__name__}.saving": saving})
