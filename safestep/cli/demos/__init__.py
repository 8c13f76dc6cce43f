"""The scenes of ``safestep demo``, and the stage that they run on."""
