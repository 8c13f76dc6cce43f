from safestep.watch.sidecar.hung_rank import HungRankTimer

__all__ = ["HungRankTimer"]
