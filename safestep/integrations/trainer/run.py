from safestep.integrations.trainer.adapter import declare_ddp_timeout, guarded_train

__all__ = ["declare_ddp_timeout", "guarded_train"]
