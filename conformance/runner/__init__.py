"""Runs cases in worker processes, as a pair of pytest plugins on xdist.

The controlling process never imports torch or the subject. `run.execute` is the way in:

    probe       asks a process on each host about the subject and the devices
    planning    picks the cases, gives each a device, and lays out the workers
    controller  the plugin that starts, watches and replaces workers; `scheduler` feeds them
    worker      the plugin inside a worker; only its `backend` imports torch
    handle      puts each of these processes under `conformance.process`'s supervisor
    recorder    stores each record, and plans the reduced cases that records point to
    folder      the output folder
"""
