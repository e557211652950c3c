version: v2
lint:
  use: [STANDARD, COMMENT_RPC, COMMENT_SERVICE, COMMENT_FIELD]
breaking:
  use: [FILE]
