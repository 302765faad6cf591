"""Watching and steering a run, for `fit` and for a loop under `nbt.live()` alike.

Both keep a `Run`. Between two steps they call `Steering` (steering.py), which applies the requests
that are waiting (controls.py), and they update a `Watcher` (watcher.py). The watcher that shows a
run is the `Monitor` (monitor.py). It decides when to draw, and when to let its probes (probes.py)
measure the model's predictions or the health of its layers (health.py, loop_health.py).
A loop does not show its loss or its data, so loop_loss.py and loop_data.py stand in for those.

A measurement is a plain record (readings.py), from which findings.py concludes what is wrong. The
`Examiner` (examiner.py) does both for `fit`, also when nothing shows the run, and trial.py trains a
copy with the change that a finding proposes.
"""
