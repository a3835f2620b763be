"""The [swap] section of the settings."""

from urllib.parse import urlsplit

from pydantic import Field, field_validator

from llama_suffix.files import Strict


class SwapSettings(Strict):
    url: str | None = None
    config: str | None = None
    config_dir: str | None = None
    keep_loaded: list[str] = Field(default_factory=list)
    allow_stopped: bool = False
    idle_seconds: float = Field(default=10, gt=0, le=3600)
    wait_seconds: float = Field(default=900, gt=0, le=86400)
    reload_seconds: float = Field(default=15, gt=0, le=3600)
    max_interruptions: int = Field(default=3, ge=0)

    @field_validator("url")
    @classmethod
    def _plain_address(cls, url: str) -> str:
        parts = urlsplit(url.strip())
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("must look like http://127.0.0.1:8080")
        if parts.username or parts.password or parts.query:
            raise ValueError("must not hold a key; put that in the variable LLAMA_SWAP_API_KEY")
        # People paste the address that their clients or their browser use.
        return parts._replace(fragment="").geturl().rstrip("/").removesuffix("/v1").removesuffix("/ui")

    @property
    def configured(self) -> bool:
        return bool(self.url or self.config or self.config_dir)
