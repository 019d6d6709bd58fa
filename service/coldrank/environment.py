"""Settings that `COLDRANK_*` variables can give."""

from pydantic_settings import BaseSettings, SettingsConfigDict

PREFIX = "COLDRANK_"


class FromEnvironment(BaseSettings):
    """An argument beats a variable, which beats the default. An empty variable counts as absent."""

    model_config = SettingsConfigDict(env_prefix=PREFIX, env_ignore_empty=True, frozen=True, allow_inf_nan=False)
