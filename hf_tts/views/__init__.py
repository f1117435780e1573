"""Results for people to read: in a terminal, a notebook, an HTML page, a plot or a spreadsheet."""

from hf_tts.views.plots import plot_first_correct_step, plot_phi, plot_scaling

__all__ = ["plot_first_correct_step", "plot_phi", "plot_scaling"]
