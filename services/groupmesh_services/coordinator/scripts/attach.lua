local token = ARGV[1]
if get('state') ~= 'running' then return false end
if get('token') ~= token then
  detach()
  redis.call('HSET', meta, 'token', token, 'attached', math.max(now(), (get('attached') or 0) + 1))
  announce('score')
end
return get('attached') or now()
