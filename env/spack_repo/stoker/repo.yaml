repo:
  namespace: stoker
  api: v2.2
