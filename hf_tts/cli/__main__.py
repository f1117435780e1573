"""`python -m hf_tts.cli`, which is what `accelerate launch -m` needs."""

import sys

from hf_tts.cli import main

sys.exit(main())
