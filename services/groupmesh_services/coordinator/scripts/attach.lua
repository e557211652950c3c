local token = ARGV[1]
if get('state') ~= 'running' then return false end
if get('token') ~= token then
  detach()
  redis.call('HSET', meta, 'token', token)
  announce('score')
end
return true
