from safestep.integrations.trainer.adapter import guarded_evaluation

__all__ = ["guarded_evaluation"]
